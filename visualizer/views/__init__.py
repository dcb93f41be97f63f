"""One file for each part of the screen: a function from the playhead and a size to lines of text."""
