"""The debugger in a real terminal: a tmux server of the test's own."""

import os
import shlex
import subprocess
import tempfile
import time

import pytest

PROMPT = "(qparity)"


class Terminal:
    def __init__(self, qparity, socket):
        self.qparity = qparity
        self.socket = socket

    def tmux(self, *words, check=True):
        return subprocess.run(
            ["tmux", "-u", "-f", os.devnull, "-S", self.socket, *words],
            cwd=self.qparity.folder,
            capture_output=True,
            text=True,
            check=check,
            timeout=60,
        ).stdout

    def start(self, *words, variables=()):
        state = f"XDG_STATE_HOME={self.qparity.folder}"
        settings = ["-u", "NO_COLOR", "LC_ALL=C.UTF-8", f"EDITRC={os.devnull}", state, *variables]
        line = shlex.join(["env", *settings, str(self.qparity.binary), "debug", *map(str, words)])
        # The shell outlives Ctrl-C and the debugger, to show its exit code.
        script = f'trap : INT; {line}; echo "exit $?"; read -r line'
        self.tmux("new-session", "-d", "-x", "100", "-y", "200", "sh", "-c", script)
        self.wait_for_line(PROMPT)

    def screen(self, *flags):
        return self.tmux("capture-pane", "-p", *flags).rstrip()

    def wait(self, holds):
        deadline = time.monotonic() + 60
        while not holds(screen := self.screen()):
            assert time.monotonic() < deadline, screen
            time.sleep(0.02)
        return screen

    def wait_for_line(self, line):
        return self.wait(lambda screen: screen.split("\n")[-1] == line)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def enter(self, *keys, shows):
        """Presses Enter after the keys, and waits for one more `shows` and the next prompt."""
        before = self.screen().count(shows)
        self.press(*keys, "Enter")
        return self.wait(lambda screen: screen.count(shows) > before and screen.endswith(PROMPT))


@pytest.fixture
def terminal(qparity):
    # A socket's path must be short, which pytest's folders are not.
    with tempfile.TemporaryDirectory() as folder:
        terminal = Terminal(qparity, f"{folder}/tmux")
        yield terminal
        terminal.tmux("kill-server", check=False)


@pytest.fixture
def small(root):
    return root / "fixtures" / "faults" / "scenarios" / "small.toml"


def test_a_line_can_be_edited_and_a_typo_ends_nothing(terminal, small):
    terminal.start(small)
    terminal.press("cho one thre", "C-a", "e", "C-e", "ee", "BSpace", *["Left"] * 5, "twö ")
    terminal.enter(shows="\none twö three\n")
    terminal.enter("ehco", shows='did you mean "echo"?')
    terminal.press("half a line")
    terminal.wait_for_line(f"{PROMPT} half a line")
    terminal.press("C-c")
    terminal.wait_for_line(PROMPT)
    terminal.enter("echo gone ", "C-w", "kept", shows="\nkept\n")
    terminal.press("C-d")
    terminal.wait_for_line("exit 0")


def test_a_sourced_script_that_fails_is_exit_2(terminal, small):
    (terminal.qparity.folder / "typo.txt").write_text("ehco\n")
    terminal.start(small)
    terminal.enter("source typo.txt", shows="typo.txt:1: unknown command")
    terminal.press("C-d")
    terminal.wait_for_line("exit 2")


def test_history_is_recalled_searched_and_kept_for_the_next_session(terminal, small):
    terminal.start(small)
    terminal.enter("echo first", shows="\nfirst\n")
    terminal.enter("echo second", shows="\nsecond\n")
    terminal.enter("Up", "Up", shows="\nfirst\n")
    terminal.press("quit", "Enter")
    terminal.wait_for_line("exit 0")
    terminal.tmux("kill-server")
    terminal.socket += "2"
    terminal.start(small)
    terminal.enter("C-r", "sec", shows="\nsecond\n")


def test_tab_completes_commands_layers_and_tensors(terminal, small):
    terminal.start(small)
    terminal.press("lay", "Tab", "fc2.i", "Tab")
    terminal.wait_for_line(f"{PROMPT} layer fc2.input_quant")
    terminal.enter(shows="fc2.input_quant, observe")
    terminal.press("break fc3", "Tab")
    terminal.wait(lambda screen: "fc3  fc3.input_quant  fc3.weight_quant" in screen)
    terminal.wait_for_line(f"{PROMPT} break fc3")
    terminal.enter("C-u", "print bn/running_m", "Tab", "[2]", shows="bn/running_mean [4]: ")


def test_an_empty_line_repeats_a_move_and_ctrl_c_stops_a_run(terminal, small):
    terminal.start(small, "--steps", 10**8, "--layer", "fc1.weight_quant")
    terminal.enter("step", shows="fc1.weight_quant, update")
    terminal.enter(shows="fc1.weight_quant, scale")
    terminal.press("continue", "Enter")
    terminal.wait(lambda screen: "/100000000" in screen)
    terminal.press("C-c")
    terminal.wait(lambda screen: "Interrupted." in screen and screen.endswith(PROMPT))
    terminal.enter("goto 1", shows="step 1 (train), fc1.weight_quant")


@pytest.mark.parametrize(("variables", "coloured"), [((), True), (("NO_COLOR=1",), False)])
def test_a_divergence_is_red_unless_colour_is_refused(terminal, small, variables, coloured):
    terminal.start(small, "--fault", "truncation", variables=variables)
    terminal.enter("continue", shows="DIVERGES")
    assert ("\x1b[31mDIVERGES" in terminal.screen("-e")) == coloured
