"""The checks of a control node."""
