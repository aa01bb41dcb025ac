cmake_minimum_required(VERSION 3.25)
project(cpp_user LANGUAGES CXX)

find_package(gradwire 0.2 REQUIRED)
add_executable(cpp_client ../client.cpp)
target_link_libraries(cpp_client PRIVATE gradwire::gradwire)
