"""The checks of lab 20: the three strategies, and the trainer that uses them."""
