"""The tasks. AutoLR was designed on TUNING, and frozen before any task of HELD_OUT was run."""

from benchmarks.convergence.tasks import images, pretrained, synthetic, text

TUNING = (
    images.mlp_classifier,
    images.mlp_batch_8,
    images.softmax_constant_lr,
    images.zero_weights,
    images.mlp_transfer,
    images.batch_norm_mlp,
    images.batch_norm_cnn,
    images.vision_transformer,
    images.autoencoder_constant_lr,
    synthetic.regression,
    synthetic.regression_10000_steps,
    synthetic.variational_inference,
    synthetic.matrix_factorization,
    synthetic.diffusion,
    synthetic.gan,
    synthetic.pinn_poisson,
    text.transformer,
    text.transformer_batch_4,
    text.post_norm_transformer,
    text.llama,
    text.lstm,
    text.large_embedding,
    pretrained.minilm,
    pretrained.minilm_lora,
    pretrained.dinov2,
    pretrained.resnet50,
)
HELD_OUT = (
    images.resnet_weight_decay,
    images.resnet_transfer,
    images.gru_on_rows,
    images.variational_autoencoder,
    images.convolutional_denoiser,
    synthetic.pinn_burgers,
    text.gpt2_constant_lr,
    text.post_norm_bert,
    text.next_character_10000_steps,
    text.word_embeddings,
    pretrained.e5,
    pretrained.dinov2_lora,
    pretrained.distilgpt2,
)
TASKS = {task.__name__: task for task in (*TUNING, *HELD_OUT)}
