"""The actions that only move the viewer about in a recording. `keys.py` binds them."""

from itertools import islice

from streamscope.analysis.waits import Wait
from streamscope.tracing.records import Place
from streamscope.tracing.track import NEVER
from streamscope.visualizer.pages import compare
from streamscope.visualizer.scene import PAGES, Scene

_LINES_A_LEAF = 12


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
        if scene.page == "compare" and not compare.is_of_two_steps(scene) and (both := compare.pair(scene)):
            scene.compared_step = compare.compared_step(scene, both) + by
        else:
            scene.playback.skip_token(by)

    def action_operation(self, by: int) -> None:
        self.scene.playback.skip_operation(by)
        self.scene.playback.is_paused, self.scene.scroll = True, 0

    def action_operation_back(self, by: int) -> None:
        self.action_operation(-by)

    def action_wait(self, by: int) -> None:
        """Down or up the list of waits, and round at its ends."""
        ranks = self.scene.waits
        if not ranks:
            self.scene.notice = "No wait for the device was recorded."
        elif (chosen := self.scene.playback.chosen_wait) and chosen in ranks:
            self.action_wait_ranked((ranks[chosen] + by) % len(ranks))
        else:
            self.action_wait_ranked(int(self.scene.page == "waits" and by > 0) % len(ranks))

    def action_wait_ranked(self, rank: int) -> None:
        if span := next(islice(self.scene.waits, rank, None), None):
            wait = Wait(self.scene.recording, span)
            self.scene.playback.chosen_wait = span
            self.action_seek((span.begin + wait.end) // 2)
            self.scene.viewport.show(span.begin, wait.end)
            self._resumes = False

    def action_wait_back(self, by: int) -> None:
        self.action_wait(-by)

    def action_race(self) -> None:
        scene, races = self.scene, self.scene.recording.races
        if not races:
            scene.notice = scene.race_verdict
            return
        scene.chosen_race = 0 if scene.chosen_race is None else (scene.chosen_race + 1) % len(races)
        self.action_seek(races[scene.chosen_race].time)
        scene.viewport.fit_token()
        self._resumes = False

    def action_jump(self, to_end: int) -> None:
        self.scene.playback.seek(self.scene.playback.bounds[to_end])

    def action_seek(self, time: int) -> None:
        self.scene.playback.seek(time)
        self.scene.playback.is_paused = True

    # The timeline

    def action_vertical(self, by: int) -> None:
        scene = self.scene
        if scene.page == "text":
            scene.text_scroll += by
        elif scene.page == "inspect":
            scene.scroll -= 3 * by
        elif scene.page == "waits":
            self.action_wait(-1 if by > 0 else 1)
        elif scene.page == "compare":
            scene.compared_zoom = max(1 / 64, min(1 << 14, scene.compared_zoom * 2.0**by))
        else:
            scene.viewport.zoom(2.0**by)

    def action_leaf(self, by: int) -> None:
        """Page up and page down. On the first page, up opens the text."""
        if self.scene.page == "text":
            self.scene.text_scroll += _LINES_A_LEAF * by
        elif self.scene.page != "stream" or not self.scene.has_text:
            self.action_vertical(8 * by)
        elif by > 0:
            self.action_page("text")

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

    def action_lanes(self) -> None:
        following = self.scene.lanes_page + 1  # drawing finds out whether there is such a page
        self.action_page("stream")
        self.scene.lanes_page = following

    # The pages

    def action_page(self, page: str) -> None:
        """The other pages do not move, so playback pauses until the viewer comes back."""
        playback = self.scene.playback
        if page != "stream" and not playback.is_paused:
            playback.is_paused = self._resumes = True
        elif page == "stream" and self._resumes:
            self.action_pause()
        self.scene.page, self.scene.lanes_page, self.scene.text_scroll = page, 0, 0

    def action_against_measured(self) -> None:
        scene = self.scene
        if scene.measured:
            scene.against_measured = not (scene.against_measured and scene.page == "compare")
            self.action_page("compare")
        else:
            scene.notice = "This run is measured. Press g first, for a prediction to compare it with."

    def action_next_page(self) -> None:
        self.action_page(PAGES[(PAGES.index(self.scene.page) + 1) % len(PAGES)])

    def action_verdicts(self) -> None:
        self.scene.hides_verdicts = not self.scene.hides_verdicts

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
            other.page, other.hides_verdicts = self.scene.page, self.scene.hides_verdicts
            other.playback.is_paused = self.scene.playback.is_paused
            self.scene = other
