"""Episodes and live robots in Rerun. Only this package imports it."""
