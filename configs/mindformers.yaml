# The MindFormers recipe, for train_visualglm.py.
lora_rank: 10
lora_alpha: 128
lora_layers: [0, 14]
lora_targets: [query_key_value, dense]
batch_size: 1
group_size: 1
max_steps: 1500
schedule: annealing
lr: 1.0e-5
warmup: 0.0667 # 100 of the 1,500 steps
weight_decay: 0.01
grad_clip: 0.1
max_length: 320
dtype: fp16
