"""The student's framework: their saved answers, loaded into a project notebook or exported."""
