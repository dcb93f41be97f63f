"""The screen. It draws trace records and sends controls, and never imports torch or Triton.

A view (`views/`) is a function from the `Scene` and a size to a `Picture`: lines of styled text. A page
(`pages/`) lays views out. `drawing/canvas.py` shows the picture in Textual, and `export/` saves it.

A token's way to the screen, on each tick of `app.py`: `live.py` adds what has arrived to the recording,
`playback.py` moves the playhead, and `pages/screen.py` draws the `Moment` that it is at.
"""

from streamscope.visualizer.export.notebook import show

__all__ = ["show"]
