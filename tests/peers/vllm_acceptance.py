"""Run by vLLM's Python: OUT TARGET SPECULATIVE_CONFIG PROMPTS. Writes the acceptance length."""

import json
import os
import sys

# Otherwise vLLM looks up an outside address, and reports its use.
os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}

if __name__ == "__main__":
    import vllm

    out, target = sys.argv[1:3]
    speculation, prompts = map(json.loads, sys.argv[3:])
    settings = {"dtype": "float32", "max_model_len": 1024, "enforce_eager": True}
    engine = vllm.LLM(target, speculative_config=speculation, disable_log_stats=False, **settings)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    engine.chat(chats, vllm.SamplingParams(temperature=0, max_tokens=128))
    count = {metric.name: getattr(metric, "value", 0) for metric in engine.get_metrics()}
    accepted = count["vllm:spec_decode_num_accepted_tokens"]
    passes = count["vllm:spec_decode_num_drafts"]
    with open(out, "w") as file:
        print(1 + accepted / passes, file=file)
