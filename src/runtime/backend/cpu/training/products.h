/* Training's products on the CPU. */
#pragma once

#include "runtime/backend/training.h"

void cpu_project(backend *be, const project_op *op);
void cpu_multiply(backend *be, const multiply_op *op);
