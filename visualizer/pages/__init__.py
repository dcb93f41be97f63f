"""Each page lays out its views for any size from 80 by 24 up. `screen.py` puts a page between the bars."""
