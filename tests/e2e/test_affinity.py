"""Conversations through two gateways that share nothing, to two real engines."""

import random

from parts import Gateway

TOPICS = ["locks", "weirs", "barges", "towpaths", "aqueducts", "tunnels"]


def cached_tokens(folder, engines, routing):
    policy = {"pools": {"smol": {"backends": [engine.url for engine in engines], "routing": routing}}}
    choose, cached = random.Random(1).choice, 0
    with Gateway(folder, policy) as first, Gateway(folder, policy) as second:
        clients = [first.ready().openai(), second.ready().openai()]
        for topic in TOPICS:
            messages = [{"role": "user", "content": f"{routing} and {topic}: " + f"tell me about {topic}, " * 8}]
            for _ in range(3):
                reply = choose(clients).chat.completions.create(
                    model="smol", messages=messages, max_tokens=4, temperature=0
                )
                cached += reply.usage.prompt_tokens_details.cached_tokens
                messages += [
                    {"role": "assistant", "content": reply.choices[0].message.content},
                    {"role": "user", "content": "Go on."},
                ]
    return cached


def test_two_gateways_find_more_cached_than_round_robin_does(folder, engines):
    affinity, round_robin = (cached_tokens(folder, engines, routing) for routing in ("prefix_affinity", "round_robin"))
    assert affinity > 1.1 * round_robin
