"""Score the attacks against the ground truth, derive the verdict, and gate a release."""
