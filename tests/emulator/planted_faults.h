#pragma once

#include <string>
#include <vector>

namespace emulator {

std::vector<float> sum_with_fault(std::vector<float> values, const std::string& fault);

}  // namespace emulator
