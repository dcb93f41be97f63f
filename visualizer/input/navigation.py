"""The actions that only move the viewer about in a recording. `keys.py` binds them."""

from streamscope.tracing.records import Place
from streamscope.tracing.track import NEVER
from streamscope.visualizer.pages import compare
from streamscope.visualizer.scene import Scene


class Navigation:
    scene: Scene
    _resumes = False  # playing goes on once the viewer is back from another page

    # Playing

    def action_pause(self) -> None:
        self.scene.playback.is_paused = not self.scene.playback.is_paused
        self._resumes = False

    def action_pace(self, by: int) -> None:
        self.scene.playback.change_pace(by)

    def action_real_time(self) -> None:
        self.scene.playback.toggle_real_time()
        self.scene.playback.is_paused = False

    def action_token(self, by: int) -> None:
        scene = self.scene
        if scene.page == "compare" and (both := compare.pair(scene)):
            scene.compared_step = compare.compared_step(scene, both) + by
        else:
            scene.playback.skip_token(by)

    def action_operation(self, by: int) -> None:
        self.scene.playback.skip_operation(by)
        self.scene.playback.is_paused, self.scene.scroll = True, 0

    def action_operation_back(self, by: int) -> None:
        self.action_operation(-by)

    def action_jump(self, to_end: int) -> None:
        self.scene.playback.seek(self.scene.playback.bounds[to_end])

    def action_seek(self, time: int) -> None:
        self.scene.playback.seek(time)
        self.scene.playback.is_paused = True

    # The timeline

    def action_vertical(self, by: int) -> None:
        scene = self.scene
        if scene.page == "inspect":
            scene.scroll -= 3 * by
        elif scene.page == "compare":
            scene.compared_zoom = max(1 / 64, min(1 << 14, scene.compared_zoom * 2.0**by))
        else:
            scene.viewport.zoom(2.0**by)

    def action_point(self, share: float) -> None:
        self.action_seek(self.scene.viewport.time_at(share))

    def action_zoom_at(self, by: int, share: float) -> None:
        self.action_point(share)
        self.scene.viewport.zoom(1.5**by)

    def action_pan(self, share: float) -> None:
        self.scene.viewport.pan(share)
        self.scene.playback.is_paused = True

    def action_fit_token(self) -> None:
        self.scene.viewport.fit_token()

    def action_fit_all(self) -> None:
        self.scene.viewport.fit_all()

    # The pages

    def action_page(self, page: str) -> None:
        """The other pages do not move, so playback pauses until the viewer comes back."""
        playback = self.scene.playback
        if page != "stream" and not playback.is_paused:
            playback.is_paused = self._resumes = True
        elif page == "stream" and self._resumes:
            self.action_pause()
        self.scene.page = page

    def action_inspect(self, stream: int, number: int) -> None:
        op = self.scene.recording.op_before(Place(stream, number + 1))
        if op and op.end != NEVER:
            self.action_page("inspect")
            self.action_seek(self.scene.playback.middle_of(op))
            self.scene.scroll = 0

    def action_listing(self, index: int | None = None) -> None:
        self.scene.listing = self.scene.listing + 1 if index is None else index
        self.scene.scroll = 0

    def action_swap(self) -> None:
        if (other := self.scene.other) and not self.scene.loading:  # this scene reads both files
            other.other = self.scene
            other.page = self.scene.page
            other.playback.is_paused = self.scene.playback.is_paused
            self.scene = other
