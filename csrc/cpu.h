// Runs a table on the CPU: picks the instruction set, and spreads the chunks over threads.
#pragma once

#include <string>
#include <vector>

#include "table.h"

namespace acss {

std::vector<std::string> supported_isas();  // widest first
std::string current_isa();
void select_isa(const std::string& name);

void run_on_cpu(Launch launch, const std::vector<Group>& groups, std::vector<Row>& rows,
                bool sums, bool apply, int threads);

}  // namespace acss
