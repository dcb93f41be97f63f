"""All that the viewer can do. The bindings, the help screen and the command palette come from here."""

from typing import NamedTuple


class Key(NamedTuple):
    keys: str  # as Textual names them
    shown: str
    action: str
    does: str
    needs_engine: bool = False
    with_last: str = ""  # what it and the key before it do, if they share a row of the help


GROUPS = {
    "Play": [
        Key("space", "space", "pause", "pause, or play"),
        Key("plus,equals_sign", "+", "pace(1)", "faster"),
        Key("minus", "-", "pace(-1)", "slower, to single operations"),
        Key("r", "r", "real_time", "real time, or back"),
        Key("right", "→", "token(1)", "next token, or step"),
        Key("left", "←", "token(-1)", "previous token, or step", with_last="next, previous token or step"),
        Key("full_stop", ".", "operation(1)", "next operation"),
        Key("comma", ",", "operation(-1)", "previous operation", with_last="next, previous operation"),
        Key("j", "j", "wait(1)", "next wait"),
        Key("k", "k", "wait(-1)", "previous wait", with_last="through the waits, by rank"),
        Key("e", "e", "race", "next race in a script"),
        Key("home", "home", "jump(0)", "to the start"),
        Key("end", "end", "jump(1)", "to the end"),
        Key("g", "g", "next_card", "as predicted for the next GPU"),
    ],
    "Timeline": [
        Key("up", "↑", "vertical(1)", "zoom in; scroll up"),
        Key("down", "↓", "vertical(-1)", "zoom out; scroll down"),
        Key("left_square_bracket,shift+left", "[", "pan(-0.25)", "pan left"),
        Key(
            "right_square_bracket,shift+right", "]", "pan(0.25)", "pan right", with_last="pan left, pan right"
        ),
        Key("f", "f", "fit_token", "fit the token, or step"),
        Key("a", "a", "fit_all", "fit the whole run"),
        Key("l", "l", "lanes", "all lanes, a page at a time"),
    ],
    "Engine": [
        Key("enter", "enter", "ask", "type a prompt, and chat on", True),
        Key("n", "n", "ask(True)", "start a new conversation", True),
        Key("d", "d", "traffic", "send demo traffic to a server", True, "new chat; a server's traffic"),
        Key("G", "G", "again", "run the last prompt again", True),
        Key("x", "x", "stop", "stop this answer", True),
        Key("s", "s", "switches", "flip switches", True),
        Key("w", "w", "save", "save the recording", True),
    ],
    "Look": [
        Key("1,escape", "1", "page('stream')", "the stream"),
        Key("2,i", "2", "page('inspect')", "inspect an operation"),
        Key("3,p", "3", "page('profile')", "profile: host and device"),
        Key("4,c", "4", "page('compare')", "compare two runs"),
        Key(
            "m",
            "m",
            "against_measured",
            "compare predicted and measured",
            with_last="compare runs; with measured",
        ),
        Key("5", "5", "page('waits')", "what each wait was for"),
        Key("6", "6", "page('text')", "all the text", with_last="the waits; all the text"),
        Key("7", "7", "page('roofline')", "the roofline", with_last="the waits; the text; roofline"),
        Key("v", "v", "verdicts", "show or hide the verdicts"),
        Key("tab", "tab", "listing()", "source, IR, or C or PTX"),
        Key("b", "b", "swap", "swap two recordings"),
        Key("o", "o", "open", "open a bundled recording"),
        Key("t", "t", "next_theme", "dark or light"),
        Key("question_mark,f1", "?", "help", "help"),
        Key("q,ctrl+c", "q", "quit", "quit", with_last="help; quit"),
    ],
}
KEYS = [key for group in GROUPS.values() for key in group]
