"""The architectures that `zoo.build` accepts, one module for each family."""
