"""`labsupport framework`, which writes a student's answers as a repository of their own."""
