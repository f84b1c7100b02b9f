"""Lab 20: a data-parallel training framework from the answers of labs 04 to 06."""
