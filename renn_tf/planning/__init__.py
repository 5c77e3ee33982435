"""Select where to cut a network for a method and a device, and compare the costs of the alternatives."""
