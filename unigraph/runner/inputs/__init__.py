"""A call's arguments, the key that they make, and the device that they are on."""
