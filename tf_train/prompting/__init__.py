"""The one way from messages to tokens, and from generated tokens to the text that is graded.

SFT, GRPO, evaluation and sampling all come through here. It imports none of them.
"""
