/* A run's output folder: checks that nothing in it would be lost, and locks other runs out. */
#pragma once

#include "workbench/train/train.h"

/* Whether the request resumes, and there is a checkpoint to resume from. */
bool output_resumes(const train_request *r);
/* Refuses a folder in which the run would destroy earlier work. It changes nothing. */
gesso_status output_check(const train_request *r, bool keeps_checkpoints, gesso_error *err);
/* Makes the folder, holds it until folder_unlock(hold), and clears away what a killed or replaced run has left. */
gesso_status output_take(const train_request *r, bool keeps_checkpoints, int *hold, gesso_error *err);
