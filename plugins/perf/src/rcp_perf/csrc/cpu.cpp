// The CPU library. It includes no torch header, so it compiles in seconds and suits any torch.
#include "activation.h"
#include "adamw_cpu.h"
#include "attention.h"
#include "cross_entropy.h"
#include "dropout.h"
#include "norm.h"
#include "product.h"
#include "rotary.h"
