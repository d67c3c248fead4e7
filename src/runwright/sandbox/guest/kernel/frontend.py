"""Takes the messages that a Jupyter kernel would publish, and does what nbclient does with them.

Displays go to the host. Widgets' models are kept here, and Output widgets capture as in a browser.
"""

from __future__ import annotations

import base64
import io
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import comm
from comm.base_comm import BaseComm

from ..link import Link
from ..tracebacks import shorten
from ..values import encode

Json = dict[str, Any]
DISPLAYS = ("display_data", "execute_result", "update_display_data")
RASTER_TYPES = ("image/png", "image/jpeg")
# Images are shrunk to these bounds. Models scale larger ones down, and clients refuse huge ones.
LONGEST_SIDE = 1568
IMAGE_BYTES = 700_000


class Frontend:
    """Handles published messages.

    Libraries reach it as `get_ipython().kernel` and its `session`.
    """

    iopub_socket = None

    def __init__(self, link: Link, display_limit: int) -> None:
        self.session = self
        self.comm_manager = comm.get_comm_manager()
        self._link = link
        self._display_limit = display_limit
        self._parent: Json | None = None
        self._models: dict[str, _WidgetModel] = {}
        self._changed: dict[str, _WidgetModel] = {}
        self._capturing: list[_WidgetModel] = []
        self._streams = (sys.stdout, sys.stderr)
        vars(comm).update(create_comm=lambda *args, **options: _Comm(self, *args, **options))

    @property
    def is_capturing(self) -> bool:
        return bool(self._capturing)

    def get_parent(self, channel: str | None = None) -> Json:
        self._parent = self._parent or {"header": {"msg_id": uuid.uuid4().hex}}
        return self._parent

    def send(
        self, stream: Any, msg_or_type: str, content: Json | None = None, *_: Any, **options: Any
    ) -> None:
        self.publish(msg_or_type, content or {}, options.get("buffers") or ())

    send_response = send

    def publish(self, kind: str, content: Json, buffers: Sequence[bytes] = ()) -> None:
        if kind in DISPLAYS:
            self._display(kind, content)
        elif kind in ("comm_open", "comm_msg"):
            self._update_model(content, buffers)
        elif self._capturing and kind in ("stream", "error", "clear_output"):
            self._capture(kind, content)
        elif kind == "clear_output" and not self._link.is_forked:
            self._link.send("clear", wait=bool(content.get("wait")))
            self._link.ask("catch_up")
        elif kind == "stream":
            getattr(sys, content["name"]).write(content["text"])
        elif kind == "error" and sys.__stderr__:  # `%%capture` must not hide an error.
            sys.__stderr__.write("\n".join(content["traceback"]) + "\n")

    def end_cell(self) -> None:
        self._parent = None
        for model_id, model in list(self._changed.items()):
            if model.has_new_outputs and (peer := self.comm_manager.comms.get(model_id)):
                model.has_new_outputs = False
                update = {"method": "update", "state": {"outputs": list(model.state["outputs"])}}
                with suppress(Exception):
                    peer.handle_msg({"content": {"data": update}, "buffers": []})
        changed, self._changed = self._changed, {}
        for model_id, model in changed.items():
            if "_model_name" in model.state and len(encode(model.entry())) <= self._display_limit:
                self._link.send("widget", id=model_id, model=model.entry())

    def _display(self, kind: str, content: Json) -> None:
        data = _fit_bundle(content["data"], self._display_limit)
        metadata = content.get("metadata") or {}
        is_value, is_update = kind == "execute_result", kind == "update_display_data"
        if self._capturing and not is_update:
            count = {"execution_count": content.get("execution_count")} if is_value else {}
            self._capture(kind, {"data": data, "metadata": metadata, **count})
        elif self._link.is_forked:  # A worker of a pool shares the streams, but not the pipe.
            print(data.get("text/plain", ""))
        else:
            display_id = (content.get("transient") or {}).get("display_id")
            self._link.send(
                "display",
                data=data,
                metadata=metadata,
                is_value=is_value,
                is_update=is_update,
                display_id=display_id and str(display_id),
            )
            if not is_value:  # Wait for the host, so that later prints stay after the display.
                self._link.ask("catch_up")

    def _update_model(self, content: Json, buffers: Sequence[bytes]) -> None:
        data = content.get("data") or {}
        if not isinstance(state := data.get("state"), dict):
            return
        model = self._models.setdefault(content["comm_id"], _WidgetModel(content["comm_id"]))
        self._changed[model.id] = model
        model.state.update(state)
        for path, buffer in zip(data.get("buffer_paths") or (), buffers):
            model.buffers[tuple(path)] = base64.b64encode(buffer).decode()
        if model.state.get("_model_name") == "OutputModel" and "msg_id" in state:
            self._set_capturing(model, bool(state["msg_id"]))

    def _set_capturing(self, model: _WidgetModel, is_on: bool) -> None:
        was_capturing = self.is_capturing
        self._capturing = [each for each in self._capturing if each is not model]
        if is_on:
            self._capturing.append(model)
        if self.is_capturing and not was_capturing:
            self._streams = (sys.stdout, sys.stderr)
            sys.stdout, sys.stderr = _Captured(self, "stdout"), _Captured(self, "stderr")
        elif was_capturing and not self.is_capturing:
            sys.stdout, sys.stderr = self._streams

    def _capture(self, kind: str, content: Json) -> None:
        model = self._capturing[-1]
        self._changed[model.id] = model
        model.capture(kind, content)


class _WidgetModel:
    """The state of one widget, as a browser would hold it."""

    def __init__(self, model_id: str) -> None:
        self.id = model_id
        self.state: Json = {}
        self.buffers: dict[tuple[Any, ...], str] = {}
        self.has_new_outputs = False
        self._clears_next = False

    def capture(self, kind: str, content: Json) -> None:
        if kind == "clear_output" and content.get("wait"):
            self._clears_next = True
            return
        clears = self._clears_next or kind == "clear_output"
        outputs = self.state["outputs"] = [] if clears else list(self.state["outputs"])
        self._clears_next, self.has_new_outputs = False, True
        last = outputs[-1] if outputs else {}
        if kind == "stream" and last.get("name") == content["name"]:
            outputs[-1] = {**last, "text": last["text"] + content["text"]}
        elif kind != "clear_output":
            outputs.append({"output_type": kind, **content})

    def entry(self) -> Json:
        """Returns the model in the form that an `.ipynb` file stores."""
        names = ("model_name", "model_module", "model_module_version")
        entry = {**{name: self.state.get(f"_{name}") for name in names}, "state": self.state}
        if self.buffers:
            entry["buffers"] = [
                {"data": data, "encoding": "base64", "path": path}
                for path, data in self.buffers.items()
            ]
        return entry


class _Captured(io.TextIOBase):
    """Stands in for a standard stream while an Output widget captures."""

    encoding = "utf-8"

    def __init__(self, frontend: Frontend, name: str) -> None:
        self._frontend = frontend
        self._name = name

    def write(self, text: str) -> int:
        if text:
            self._frontend.publish("stream", {"name": self._name, "text": text})
        return len(text)

    def fileno(self) -> int:
        return 1 if self._name == "stdout" else 2


class _Comm(BaseComm):
    def __init__(self, frontend: Frontend, *args: Any, **options: Any) -> None:
        self.kernel = frontend
        super().__init__(*args, **options)

    def publish_msg(
        self, msg_type: str, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any
    ) -> None:
        self.kernel.publish(msg_type, {"comm_id": self.comm_id, "data": data}, buffers or ())


def _fit_bundle(bundle: dict[str, Any], limit: int) -> dict[str, Any]:
    """Returns a MIME bundle as JSON data, with large values shrunk or left out."""
    fitted: dict[str, Any] = {}
    for kind, value in bundle.items():
        if kind in RASTER_TYPES:
            value = _shrink_image(base64.b64decode(value) if isinstance(value, str) else value)
            kind = "image/jpeg" if value.startswith(b"\xff\xd8") else kind
        if isinstance(value, bytes):
            value = base64.b64encode(value).decode()
        if kind == "text/plain":
            fitted[kind] = shorten(str(value), limit)
        elif len(str(value)) <= limit:
            fitted[kind] = value
    return fitted


def _shrink_image(data: bytes) -> bytes:
    with suppress(ImportError, OSError):  # Pillow comes with matplotlib.
        from PIL import Image

        image = Image.open(io.BytesIO(data))
        if max(image.size) <= LONGEST_SIDE and len(data) <= IMAGE_BYTES:
            return data
        side = LONGEST_SIDE
        while True:
            image.thumbnail((side, side))
            for form, picture in (("PNG", image), ("JPEG", image.convert("RGB"))):
                file = io.BytesIO()
                picture.save(file, form)
                if file.tell() <= IMAGE_BYTES:
                    return file.getvalue()
            side = side * 3 // 4
    return data
