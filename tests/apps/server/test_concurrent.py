"""Sixteen requests at once, each with a reply that the reference gave under every seed it tried.

It needs only the standard library: `cd tests && python3 -m unittest -v server.test_concurrent`.
"""

import unittest
from concurrent.futures import ThreadPoolExecutor

from support.serving import Server, StartError, recorded_cases

NO_GPU = ("no NVIDIA driver", "cannot load the CUDA plug-in", "CUDA cannot start")


class SixteenAtOnce(unittest.TestCase):
    def check(self, device, model, rounds):
        cases = [
            c for c in recorded_cases(model).values() if c.recorded.get("robust") or c.recorded.get("min_margin", 0) > 1
        ]
        cases = (cases * 2)[:16]
        try:
            server = Server(model, "--device", device)
        except StartError as error:
            if device == "cuda" and any(words in str(error) for words in NO_GPU):
                self.skipTest(str(error).strip())
            raise
        with server, ThreadPoolExecutor(16) as pool:
            for _ in range(rounds):  # all but the first start from the prefix cache
                replies = pool.map(lambda case: server.chat(**case.chat, return_token_ids=True), cases)
                for case, reply in zip(cases, replies, strict=True):
                    choice = reply["choices"][0]
                    self.assertEqual(choice["message"]["content"] or "", case.content, case["name"])
                    self.assertEqual(choice["token_ids"], case["generated"], case["name"])
            server.check_no_page_leaked()

    def test_on_the_cpu(self):
        self.check("cpu", "tiny-diffusion-4bit", rounds=1)

    def test_on_a_gpu(self):
        for model in "tiny-diffusion", "tiny-diffusion-4bit", "tiny-gemma4":
            self.check("cuda", model, rounds=3)
