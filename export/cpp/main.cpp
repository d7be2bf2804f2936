// Prints a line of JSON for each image, or tests this device against the reference's answers in check/.
#include <iostream>

#include "yolotiny.hpp"

namespace {

const char* const kUsage =
    "usage: detect FOLDER [--score X] [--threads N] IMAGE...\n"
    "       detect FOLDER --check\n"
    "FOLDER holds export.json. X is a confidence threshold from 0 to 1, in place of the stored ones.\n";

int print_detections(const std::string& folder, const std::vector<std::string>& images, std::optional<float> score,
                     int threads) {
  // Images side by side, each on a core of its own, go faster than one after the other on all.
  const int streams = static_cast<int>(std::min<size_t>(threads, images.size()));
  cv::setNumThreads(1);
  const yolotiny::Detector detector(folder, threads / streams);
  int status = 0;
  yolotiny::result_lines(detector, images, score, streams, [&](const yolotiny::Json& line) {
    std::cout << line.dump(-1, ' ', true, yolotiny::Json::error_handler_t::replace) << std::endl;
    if (line.contains("error")) status = 2;
  });
  return status;
}

}  // namespace

int main(int count, char** arguments) {
  std::vector<std::string> images;
  std::optional<float> score;
  int threads = cv::getNumberOfCPUs();
  bool checks = false;
  bool is_usable = true;
  for (int place = 2; place < count; ++place) {
    const std::string word = arguments[place];
    if (word == "--check") {
      checks = true;
    } else if (word == "--score" && place + 1 < count) {
      char* rest = nullptr;
      score = std::strtof(arguments[++place], &rest);
      is_usable &= rest != arguments[place] && !*rest && *score >= 0 && *score <= 1;
    } else if (word == "--threads" && place + 1 < count) {
      threads = std::atoi(arguments[++place]);
      is_usable &= threads >= 1;
    } else {
      is_usable &= word.rfind("--", 0) != 0;
      images.push_back(word);
    }
  }
  if (!is_usable || checks != images.empty()) {
    std::cerr << kUsage;
    return 2;
  }
  try {
    if (checks) return yolotiny::self_test(arguments[1], std::cout, threads) ? 0 : 1;
    return print_detections(arguments[1], images, score, threads);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 2;
  }
}
