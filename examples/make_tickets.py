"""Write made-up helpdesk tickets, each with its queue, as a chat file: python examples/make_tickets.py tickets.jsonl"""

import itertools
import json
import random
import sys
from pathlib import Path

TROUBLES = {
    "billing": [
        "I was charged twice this month",
        "my invoice shows the wrong amount",
        "the refund has not reached my card",
        "my payment was declined",
        "the price went up without notice",
        "I need a receipt for last year",
        "the discount was not applied",
        "there is a fee that I do not recognise",
    ],
    "login": [
        "I forgot my password",
        "the sign-in code never arrives",
        "my account is locked",
        "the reset link has expired",
        "it says that my username is unknown",
        "I lost the phone with my authenticator",
        "I am signed out every few minutes",
        "the security question is not accepted",
    ],
    "delivery": [
        "my parcel has not arrived",
        "the tracking number does not work",
        "the courier left the box next door",
        "the order went to my old address",
        "half of the shipment is missing",
        "the driver came while I was out",
        "the package is stuck at customs",
        "it has been in transit for three weeks",
    ],
    "repairs": [
        "the screen is cracked",
        "the battery no longer charges",
        "the fan makes a grinding noise",
        "two keys have come off",
        "the speaker only crackles",
        "the hinge has snapped",
        "the device gets too hot to touch",
        "the power button is stuck",
    ],
    "privacy": [
        "I want my personal data deleted",
        "my details were shared without consent",
        "I need a copy of all that you store about me",
        "my home address is visible to strangers",
        "I never agreed to being tracked",
        "my photo is used in your advertising",
        "I want to withdraw my consent to cookies",
        "someone else can see my messages",
    ],
}
OPENINGS = ["Hello, ", "Good morning, ", "Sorry to bother you, but ", "For the second time: ", "Quick one: "]
CLOSINGS = [".", ". Can you help?", ". This is urgent.", ". What should I do?"]


def main(path: str) -> None:
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"{opening}{trouble}{closing}"},
                {"role": "assistant", "content": json.dumps({"queue": queue})},
            ]
        }
        for queue, troubles in TROUBLES.items()
        for trouble, opening, closing in itertools.product(troubles, OPENINGS, CLOSINGS)
    ]
    random.Random(0).shuffle(rows)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(sys.argv[1])
