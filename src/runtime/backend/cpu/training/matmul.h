/* Training's products on the CPU. */
#pragma once

#include "runtime/backend/training.h"

void cpu_project(backend *be, const project_op *op);
void cpu_matmul(backend *be, const matmul_op *op);
