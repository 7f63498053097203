"""Moving values: to the controller and from it, among ranks, and between streams."""
