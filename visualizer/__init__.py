"""The screen. It draws trace records and sends controls, and never imports torch or Triton.

A view (`views/`) is a function from the `Scene` and a size to a `Picture`: lines of styled text. A page
(`pages/`) lays views out. `canvas.py` shows the picture in Textual, and `svg.py` writes it to a file.
"""

from streamscope.visualizer.notebook import show

__all__ = ["show"]
