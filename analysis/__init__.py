"""What can be read from a recording. The screen and the report both get their figures here."""
