// births.h: guesses which tensors to pad as they come into being. Needs the graph's lock.
//
// Tensors of many sizes that are made from nothing may be batches, or a model's weights. Batches die in between. So
// such a value names its birthplace, which is never 0, and reports there when it dies.
#pragma once

#include "hlo/size.h"
#include "view/view.h"

uint8_t birthplace_of(Fingerprint site);
void births_note_death(uint8_t birthplace);
// Whether the values of a site look like batches. *deaths is the site's own note of the count, which this updates.
bool births_look_transient(uint8_t birthplace, int64_t *deaths, int distinct_sizes, DType dtype);

bool is_cheap_to_pad(const View *view, DimSet dims);
// The dimensions that an upload of this shape should pad. Sets *birthplace for its value.
DimSet births_pad_upload(const View *view, uint8_t *birthplace);
void births_clear(void);
