// random.h: dropout, for the families that contain it. probability is the index of that argument.
#pragma once

#include "ops/args.h"

// True where an element is kept.
Val dropout_mask(Builder *b, Args *args, int probability, Val key, Shape shape);
Val dropout_apply(Builder *b, Args *args, int probability, Val x, Val mask);
