# The LoRA recipe of the Qwens' authors, for train_qwen2vl.py and train_qwen3vl.py.
# It is made for large sets, and learns little from a few hundred rows.
lora_rank: 64
lora_alpha: 128
lora_dropout: 0.05
lora_targets: [q_proj, k_proj, v_proj, o_proj]  # for Qwen3.5 add in_proj_qkv, in_proj_z, out_proj
lr: 1e-5
epochs: 1
