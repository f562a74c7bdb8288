cmake_minimum_required(VERSION 3.22)
project(chat LANGUAGES C)

find_package(gesso REQUIRED)
add_executable(chat chat.c)
target_link_libraries(chat PRIVATE gesso::gesso)

add_executable(chat_static chat.c)
target_link_libraries(chat_static PRIVATE gesso::static)
