"""`foredraft chat`."""

import argparse
import logging
import sys
from contextlib import ExitStack, closing
from typing import Any

from foredraft.cli.flags import DRAFTER_HELP, add_options, add_target
from foredraft.cli.speed import Speed
from foredraft.cli.terminal import AnswerPrinter, CtrlC, piped_messages, print_aside, typed_messages
from foredraft.core.errors import ForedraftError
from foredraft.distributed.world import launched_by_torchrun
from foredraft.engine.auto_drafter import AUTO
from foredraft.engine.chat_session import ChatSession, check_can_chat
from foredraft.engine.config import DECODING_GROUPS, DecodingConfig
from foredraft.engine.request import Request
from foredraft.engine.runner import Runner
from foredraft.engine.setup import EngineConfig, Setup
from foredraft.learn.folder import LearnFolder, default_folder
from foredraft.learn.live import LiveDrafter
from foredraft.learn.options import LearnConfig
from foredraft.learn.supervisor import supervising
from foredraft.targets.source import TargetSource

log = logging.getLogger(__name__)

# Room for a long thought and its answer. A small model that repeats itself still ends.
_MAX_NEW_TOKENS = 4096
_NOT_FOR_ONE_USER = {"batch_size", "tensor_parallel", "data_parallel"}
_NOT_FOR_A_TERMINAL = {"logprobs", "prompt_logprobs", "continue_final_message", "prediction"}
_TOOLS = {"tools", "tool_choice", "parallel_tool_calls"}  # nothing here could run them
_HELP = """\
/clear     start a new conversation
/exit      leave, as Ctrl-D does
Ctrl-C     stop an answer, or discard the line
Alt-Enter  start a new line of the message
Up, Down   recall earlier messages; Ctrl-R searches them"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_target(parser)
    parser.add_argument("--drafter", metavar="D", help=f"{DRAFTER_HELP} (default: {AUTO})")
    parser.add_argument(
        "--max-new-tokens", metavar="N", help=f"in each answer (default: {_MAX_NEW_TOKENS})"
    )
    parser.add_argument(
        "--learn",
        nargs="?",
        const=True,
        metavar="DIR",
        help="train the drafter on this chat while you type. It stores hidden states, which reveal "
        "the text (default: in your cache)",
    )
    add_options(parser, LearnConfig, only=LearnConfig.model_fields.keys() - {"learn"})
    left_out = {"max_new_tokens", *_NOT_FOR_ONE_USER, *_NOT_FOR_A_TERMINAL, *_TOOLS}
    for options in (*DECODING_GROUPS, EngineConfig):
        add_options(parser, options, only=options.model_fields.keys() - left_out)


def run(target: str, drafter: str = AUTO, **options: Any) -> int:
    if launched_by_torchrun():
        raise ForedraftError("chat runs in one process; drop torchrun, or use `foredraft serve`")
    if sys.stdin is None:
        raise ForedraftError("standard input is closed; give chat a terminal or a pipe")
    engine_config = EngineConfig.take(options)
    if options.get("learn") is True:
        options["learn"] = default_folder(TargetSource(target, engine_config))
    learn_config = LearnConfig.take(options)
    decoding = DecodingConfig.parse({"max_new_tokens": _MAX_NEW_TOKENS} | options)
    folder = LearnFolder(learn_config.learn) if learn_config.learn else None
    name = folder.starting_drafter(drafter) if folder else drafter
    setup = Setup(target, name, engine_config, needs_template=True, learns=folder is not None)
    check_can_chat(setup, decoding)
    interactive = sys.stdin.isatty()
    ctrl_c = CtrlC()
    with ExitStack() as stack:
        supervisor = None
        if folder:
            supervisor = stack.enter_context(supervising(learn_config, folder, setup, decoding))
        runner = Runner(setup)
        live = None
        if supervisor:
            supervisor.start(runner)
            live = LiveDrafter(runner, decoding, supervisor)
        session = stack.enter_context(closing(ChatSession(runner, decoding, live)))
        # On a terminal, Ctrl-C never ends the chat, not even just after an answer. In a pipe it
        # ends the program, as for any filter.
        if interactive:
            stack.enter_context(ctrl_c.noted())
            print_aside("Ctrl-C stops an answer, Ctrl-D leaves, and /help lists the rest.")
        return _converse(session, decoding, ctrl_c, interactive)


def _converse(
    session: ChatSession, decoding: DecodingConfig, ctrl_c: CtrlC, interactive: bool
) -> int:
    """Answer each message. The exit status tells a script if one of its messages was refused."""
    total = Speed()
    status = 0
    for text in typed_messages() if interactive else piped_messages():
        # Any other text that starts with a slash, such as a path, is a message.
        command = text.strip()
        if command in ("/exit", "/quit"):
            break
        if command == "/help":
            print_aside(_HELP)
        elif command == "/clear":
            session.clear()
            print_aside("The conversation is cleared.")
        elif command:
            try:
                request = _answer(session, text, ctrl_c)
            except ForedraftError as error:
                log.error("foredraft: %s", error.for_command_line)
                status = 0 if interactive else 2
            else:
                total.add(request)
                _report(request, decoding, interactive)
    print_aside(f"In all: {total}")
    return status


def _answer(session: ChatSession, text: str, ctrl_c: CtrlC) -> Request:
    printer = AnswerPrinter()
    ctrl_c.pressed = False
    request = session.answer(text, printer.show, should_stop=lambda: ctrl_c.pressed)
    printer.end()
    return request


def _report(request: Request, decoding: DecodingConfig, interactive: bool) -> None:
    """Say why an answer ended early, and on a terminal how fast it came."""
    if request.finish_reason is None:
        remark = "" if request.num_new_tokens else " The model will not remember that message."
        print_aside(f"Stopped.{remark}")
    elif request.finish_reason == "length":
        at_limit = request.num_new_tokens == decoding.max_new_tokens
        limit = "--max-new-tokens" if at_limit else "the end of the context"
        print_aside(f"The answer was cut at {limit}.")
    if interactive and request.num_new_tokens:
        speed = Speed()
        speed.add(request)
        print_aside(f"{speed}\n")
