"""The same run as predicted for a card. Each has a scene of its own, which takes over the viewer's place."""

from streamscope.analysis.cards import CARDS
from streamscope.analysis.prediction import predicted
from streamscope.analysis.steps import Step, step_numbers
from streamscope.tracing.records import Place
from streamscope.tracing.track import NEVER
from streamscope.visualizer.scene import Scene


def card_after(card: str | None) -> str | None:
    """None is the machine that the run was measured on."""
    return dict(zip([None, *CARDS], [*CARDS, None], strict=True)).get(card)


def on_card(scene: Scene, card: str | None) -> Scene:
    """With its second file, if it has one. Raises ValueError if either cannot be predicted."""

    def twin(each: Scene) -> Scene:
        base = each.measured or each
        if not card:
            return base
        recording = predicted(base.recording, card)
        return Scene(recording, base.is_live, base.is_live_script, base.address, base.name, measured=base)

    result = twin(scene)
    result.other = scene.other and twin(scene.other)
    result.against_measured = scene.against_measured
    return result


def same_step(scene: Scene, step: Step) -> Step:
    """Or the nearest that the scene has: a live run forgets its oldest."""
    numbers = step_numbers(scene.recording)
    return scene.playback.step(max(numbers[0], min(step.number, numbers[-1])))


def take_place(new: Scene, old: Scene) -> None:
    """As far through the same step; or when inspecting, at the same operation."""
    for name in ("page", "listing", "hides_verdicts", "chosen_race", "lanes_page", "compared_step"):
        setattr(new, name, getattr(old, name))
    new.playback.is_paused, new.playback.pace = old.playback.is_paused, old.playback.pace
    if old.viewport.fits_all:
        new.viewport.fit_all()
    else:
        new.viewport.fit_token()
    if moment := old.playback.moment:
        now, then = moment.step, same_step(new, moment.step)
        new.playback.seek(then.begin + (moment.time - now.begin) * then.duration // max(1, now.duration))
    op = old.playback.operation if old.page == "inspect" else None
    if op and (same := new.recording.op_before(Place(op.stream, op.number + 1))) and same.end != NEVER:
        new.playback.seek(new.playback.middle_of(same))
