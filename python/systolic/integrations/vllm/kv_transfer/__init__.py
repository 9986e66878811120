"""Prefill and decode on separate servers, by the `kv_transfer_params` that llm-d's sidecar passes between them.

    prefill server                                 decode server
    holds the prompt's pages, under a ticket  ---> the answer's parameters come with the same prompt
    each worker sends its layers and heads    <--- each worker fetches those that it has itself
    frees the pages                           <--- the scheduler releases them, or their lease ends

Only whole pages before the prompt's last token move. The decoder computes the rest, and so its own first token.
"""
