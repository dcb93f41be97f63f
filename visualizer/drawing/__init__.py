"""Styled lines, the rectangles made of them, and the widget that shows one."""
