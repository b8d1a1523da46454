"""`generate`: streams one reply to a prompt."""

import argparse

from .conversation import open_conversation
from .piped import prompt_of, with_piped_text
from .terminal import note, write_plainly


def run(arguments: argparse.Namespace) -> None:
    if not (prompt := prompt_of(arguments)) and arguments.prompt in (None, "-"):
        raise ValueError("There is no prompt. Give one after the model, or pipe text in.")
    if arguments.raw and arguments.system is not None:
        raise ValueError("--system needs a chat template. Put its text in the prompt.")
    conversation = open_conversation(arguments)
    prompt = with_piped_text(arguments, prompt)
    if arguments.raw:
        conversation.continue_text(prompt, write_plainly)
    else:
        conversation.reply(prompt, write_plainly, separates_reasoning=False)
    print(flush=True)
    if summary := conversation.summary():
        note(summary)
