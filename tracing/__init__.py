"""What a run leaves behind: records of what happened when, the recorder, and the file."""
