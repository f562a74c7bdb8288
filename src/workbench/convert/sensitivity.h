/* How much quantizing one module alone changes a model's predictions. */
#pragma once

#include "base/thread_pool.h"
#include "workbench/convert/plan.h"

typedef struct probe probe;

/* Loads the plan's model on the best device, and runs the calibration rows. Close it even after a failure. */
gesso_status probe_open(plan *from, thread_pool *team, probe **out, gesso_error *err);
void probe_close(probe *p); /* accepts NULL */
/* The mean KL divergence from the source model, with this module in its planned format. It may be NaN. */
gesso_status probe_measure(probe *p, const planned_module *m, double *kl, gesso_error *err);
