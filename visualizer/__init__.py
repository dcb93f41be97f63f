"""The Textual app. It draws trace records and sends controls, and never imports torch or Triton."""
