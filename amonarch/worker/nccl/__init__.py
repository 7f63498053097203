"""Collectives and sends of tensors on a device. A stream launches them, and waits for no peer."""
