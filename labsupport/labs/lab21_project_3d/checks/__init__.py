"""The checks of lab 21. Each part has a direct check, and the trainer is compared as a whole."""
