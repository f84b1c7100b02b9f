"""The checks of lab 22."""
