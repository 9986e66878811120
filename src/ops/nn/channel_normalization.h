// channel_normalization.h: helpers for the normalizations whose parameters have an element for each channel.
//
// Half types are computed in f32. Their parameters may be f32, and the saved statistics then are too.
#pragma once

#include "lowering/args.h"
#include "ops/nn/normalization.h"

enum { BATCH, CHANNEL };

Val arg_norm_input(Builder *b, Args *args, int index);
// A vector over the channels of x, in the compute dtype and ready to broadcast; NULL for None.
Val arg_per_channel(Builder *b, Args *args, int index, Val x);
// The dtype of count consecutive parameters, or that of x if all are None.
DType parameter_dtype(Builder *b, Args *args, int first, int count, Val x);
// Applies the weight and the bias, which follow the input.
Val apply_affine(Builder *b, Args *args, Val input, Val normalized);
Standardized standardize_batch(Builder *b, Val input, Val eps);
// The running mean is the argument at the index, and the running variance follows it.
void update_running_over(Builder *b, Args *args, int index, int momentum, Val input, Standardized batch, Val count);
// grad_out, which is the first argument, in the compute dtype.
Val arg_output_gradient(Builder *b, Args *args, Val input);
// The input is argument 1 and the output mask argument 9.
Val affine_gradients(Builder *b, Args *args, Val grad_input, Val weight_terms, Val bias_terms, DType parameters);
