"""The template desktop, through its SDK. make test-desktop runs this."""

import contextlib
import io
import socket
import struct
import tempfile
import urllib.parse

import pytest
from e2b_desktop import Sandbox
from harness import PATIENCE, eventually, fork, sh, spawn
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

pytestmark = pytest.mark.desktop

SIZE = (800, 600)
LAST_PICTURE = f"{tempfile.gettempdir()}/agentenv-desktop.png"
ORANGE, BLUE = (255, 128, 0), (0, 0, 255)
# VNC's numbers for its kinds of authentication.
OPEN, PASSWORD = 1, 2


def create(server, **options):
    return Sandbox.create(resolution=SIZE, timeout=3600, **server.options, **options)


@pytest.fixture
def desktop(server):
    return create(server)


def window_titled(desktop, title):
    """Wait until such a window has the keyboard."""
    # Without the pause, the asking would take most of an emulated CPU.
    focused = "sleep 2; xdotool getactivewindow getwindowname || true"
    eventually(lambda: title in sh(desktop, focused), f"a window {title!r} is in front", 4 * PATIENCE)
    return desktop.get_current_window_id()


def open_terminal(desktop):
    # A create returns before the desktop's own window is there, which could then take the keyboard.
    eventually(lambda: sh(desktop, "sleep 1; xdotool search --onlyvisible --class xfdesktop || true"), "Xfce is up")
    # On a busy host a key can stay down for long enough to repeat.
    sh(desktop, "xset r off")
    desktop.launch("xfce4-terminal")
    # The shell's prompt sets this title.
    return window_titled(desktop, "user@")


def enter(desktop, line):
    desktop.write(line, chunk_size=200, delay_in_ms=20)
    desktop.press("enter")


def paint(desktop, colour):
    """Have the terminal change its background."""
    enter(desktop, f"printf '\\e]11;#{bytes(colour).hex()}\\a'")


def screenshot(desktop):
    return Image.open(io.BytesIO(desktop.screenshot())).convert("RGB")


def await_colour(look, colour):
    """Wait until a terminal's worth of the picture has that colour."""

    def shown():
        picture = look()
        picture.save(LAST_PICTURE)
        assert picture.size == SIZE
        return any(c == colour and n > 100_000 for n, c in picture.getcolors(SIZE[0] * SIZE[1]))

    eventually(shown, f"the screen shows {colour}; see {LAST_PICTURE}")


def await_file(desktop, path, content):
    eventually(lambda: sh(desktop, f"cat {path} || true") == content, f"{path} says {content!r}")


class Viewer:
    """As much of a VNC client as these tests need. RFC 6143 has the messages."""

    def __init__(self, websocket):
        self.websocket, self.unread = websocket, bytearray()
        assert self.read(12) == b"RFB 003.008\n"
        websocket.send(b"RFB 003.008\n")
        self.offered = list(self.read(self.read(1)[0]))

    def read(self, count):
        while len(self.unread) < count:
            self.unread += self.websocket.recv(PATIENCE)
        data, self.unread = self.unread[:count], self.unread[count:]
        return bytes(data)

    def unpack(self, layout):
        return struct.unpack(layout, self.read(struct.calcsize(layout)))

    def log_in(self):
        self.websocket.send(bytes([OPEN]))
        assert self.unpack("!I") == (0,)
        self.websocket.send(b"\1")  # share the screen with other viewers
        width, height, bits, name_length = self.unpack("!HHB15xI")
        self.read(name_length)
        assert bits == 32
        self.screen = Image.new("RGB", (width, height))

    def look(self):
        self.websocket.send(struct.pack("!BBHHHH", 3, 0, 0, 0, *self.screen.size))
        kind, rectangles = self.unpack("!BxH")
        assert kind == 0
        for _ in range(rectangles):
            x, y, width, height, encoding = self.unpack("!HHHHi")
            assert encoding == 0
            self.screen.paste(
                Image.frombytes("RGB", (width, height), self.read(4 * width * height), "raw", "BGRX"), (x, y)
            )
        return self.screen

    def point(self, x, y):
        self.websocket.send(struct.pack("!BBHH", 5, 0, x, y))


@contextlib.contextmanager
def viewer_of(server, desktop, headers=None):
    api = urllib.parse.urlsplit(server.env["E2B_API_URL"])
    url = f"ws://{desktop.get_host(6080)}/websockify"
    options = {"open_timeout": PATIENCE, "close_timeout": 0, "ping_interval": None, "max_size": None}
    with (
        socket.create_connection((api.hostname, api.port)) as sock,
        connect(url, sock=sock, additional_headers=headers, **options) as websocket,
    ):
        yield Viewer(websocket)


def test_the_screen_the_mouse_and_the_keyboard(desktop):
    assert desktop.get_screen_size() == SIZE
    desktop.move_mouse(100, 200)
    assert desktop.get_cursor_position() == (100, 200)

    terminal = open_terminal(desktop)
    assert terminal in desktop.get_application_windows("xfce4-terminal")
    paint(desktop, ORANGE)
    await_colour(lambda: screenshot(desktop), ORANGE)

    desktop.files.write("note.txt", "")
    desktop.open("note.txt")
    window_titled(desktop, "note.txt")
    # The SDK gives this command a timeout, which would end the editor too.
    assert not [command for command in desktop.commands.list() if "xdg-open" in command.args[-1]]
    desktop.write("Typed, & saved!")
    desktop.press(["ctrl", "s"])
    await_file(desktop, "note.txt", "Typed, & saved!")

    spawn(desktop, "stdbuf -oL xev -event button -geometry 300x300+50+100 >clicks")
    window_titled(desktop, "Event Tester")
    desktop.right_click(200, 250)
    eventually(lambda: "button 3" in desktop.files.read("clicks"), "the click has arrived")
    assert "root:(200,250)" in desktop.files.read("clicks")


def test_a_page_opens_in_the_browser(desktop):
    desktop.files.write("page.html", "<!doctype html><script>document.title = `Sum ${40 + 2}`</script>")
    desktop.open("page.html")
    window_titled(desktop, "Sum 42")


def test_the_stream_shows_the_screen_and_takes_input(server, desktop):
    open_terminal(desktop)
    desktop.stream.start()
    url = urllib.parse.urlsplit(desktop.stream.get_url())
    assert b"noVNC" in server.request("GET", url.path, headers={"Host": url.netloc}).body
    # Debian's noVNC has links into other packages.
    assert sh(desktop, "find /opt/noVNC/ -xtype l") == ""
    with viewer_of(server, desktop) as viewer:
        assert viewer.offered == [OPEN]
        viewer.log_in()
        paint(desktop, ORANGE)
        await_colour(viewer.look, ORANGE)
        viewer.point(123, 321)
        eventually(lambda: desktop.get_cursor_position() == (123, 321), "the pointer has moved")
    desktop.stream.stop()
    eventually(lambda: not sh(desktop, "ss -Hltn 'sport = 5900 or sport = 6080'"), "the stream's ports are closed")


def test_a_stream_can_ask_for_a_token_and_a_password(server):
    desktop = create(server, network={"allow_public_traffic": False})
    desktop.stream.start(require_auth=True)
    with pytest.raises(InvalidStatus, match="403"), viewer_of(server, desktop):
        pass
    with viewer_of(server, desktop, {"E2B-Traffic-Access-Token": desktop.traffic_access_token}) as viewer:
        assert viewer.offered == [PASSWORD]


def test_the_same_window_is_open_after_a_resume_and_in_a_fork(server, desktop):
    terminal = open_terminal(desktop)
    enter(desktop, "word=kept")
    paint(desktop, ORANGE)
    await_colour(lambda: screenshot(desktop), ORANGE)
    desktop.stream.start()

    desktop.pause()
    desktop.connect()
    (child,) = fork(desktop, 1)
    for name, copy in ("source", desktop), ("child", child):
        assert copy.get_current_window_id() == terminal
        await_colour(lambda copy=copy: screenshot(copy), ORANGE)
        enter(copy, f"echo $word {name} >>said")
        await_file(copy, "said", f"kept {name}")

    paint(child, BLUE)
    for copy, colour in (child, BLUE), (desktop, ORANGE):
        with viewer_of(server, copy) as viewer:
            viewer.log_in()
            await_colour(viewer.look, colour)
