#include <iostream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "cli/commands/commands.h"
#include "compare/judge/text/terminal.h"

namespace qparity::cli {
namespace {

constexpr char kBash[] = R"sh(_qparity() {
  local word=$${COMP_WORDS[COMP_CWORD]} before=$${COMP_WORDS[COMP_CWORD-1]}
  local flags= choices= files=
  if ((COMP_CWORD == 1)); then
    choices='$0' flags='--help --version'
  else
    case $${COMP_WORDS[1]} in
$1    esac
  fi
  if [[ $$word == -* ]]; then choices=$$flags files=; fi
  if [[ $$files ]]; then
    compopt -o filenames 2>/dev/null
    mapfile -t COMPREPLY < <(compgen -f -- "$$word")
  else
    mapfile -t COMPREPLY < <(compgen -W "$$choices" -- "$$word")
  fi
}
complete -F _qparity qparity
)sh";

constexpr char kZsh[] = R"sh(#compdef qparity
_qparity() {
  if ((CURRENT == 2)); then
    local -a names=(
$0    )
    _describe command names
    return
  fi
  shift words
  ((CURRENT--))
  case $$words[1] in
$1  esac
}
if [[ $$funcstack[1] == _qparity ]]; then _qparity "$$@"; else compdef _qparity qparity; fi
)sh";

std::string BashValues(const Parameter& parameter) {
  if (parameter.takes == Takes::kPath) return "files=1";
  return "choices=" + ShellWord(absl::StrJoin(parameter.choices, " "));
}

std::string BashCase(const Command& command) {
  std::string flags = "--help";
  std::string after_flags;
  std::string positionals;
  for (const Parameter& parameter : command.parameters) {
    if (parameter.positional()) {
      absl::StrAppend(&positionals, BashValues(parameter), " ");
      continue;
    }
    absl::StrAppend(&flags, " ", parameter.name);
    if (parameter.takes == Takes::kNothing) continue;
    absl::StrAppend(&after_flags, "          ", parameter.name,
                    parameter.short_name.empty() ? "" : "|", parameter.short_name, ") ",
                    BashValues(parameter), " ;;\n");
  }
  return absl::StrCat("      ", command.name, ")\n        flags=", ShellWord(flags),
                      "\n        case $before in\n", after_flags, "          *) ", positionals,
                      ";;\n        esac ;;\n");
}

std::string BashScript(const std::vector<Command>& commands) {
  std::vector<std::string> names;
  std::string cases;
  for (const Command& command : commands) {
    names.push_back(command.name);
    cases += BashCase(command);
  }
  return absl::Substitute(kBash, absl::StrJoin(names, " "), cases);
}

// One specification for zsh's _arguments.
std::string ZshSpec(const Parameter& parameter, const std::string& name) {
  std::string values = parameter.takes == Takes::kPath ? "_files" : " ";
  if (!parameter.choices.empty()) values = "(" + absl::StrJoin(parameter.choices, " ") + ")";
  const std::string repeat = parameter.repeated ? "*" : "";
  if (parameter.positional()) return ShellWord(absl::StrCat(repeat, ":", name, ":", values));
  const std::string help =
      absl::StrReplaceAll(parameter.help, {{"[", "\\["}, {"]", "\\]"}, {":", "\\:"}});
  const std::string value = parameter.takes == Takes::kNothing ? "" : ":value:" + values;
  return ShellWord(absl::StrCat(repeat, name, "[", help, "]", value));
}

std::string ZshScript(const std::vector<Command>& commands) {
  std::string names;
  std::string cases;
  for (const Command& command : commands) {
    absl::StrAppend(&names, "      ", ShellWord(command.name + ":" + command.summary), "\n");
    absl::StrAppend(&cases, "    ", command.name, ") _arguments '--help[Show help]'");
    for (const Parameter& parameter : command.parameters) {
      for (const std::string& name : {parameter.name, parameter.short_name}) {
        if (!name.empty()) absl::StrAppend(&cases, " \\\n      ", ZshSpec(parameter, name));
      }
    }
    cases += " ;;\n";
  }
  return absl::Substitute(kZsh, names, cases);
}

absl::StatusOr<int> PrintCompletion(const Arguments& arguments) {
  const std::vector<Command> commands = AllCommands();
  std::cout << (arguments.Text("SHELL") == "bash" ? BashScript(commands) : ZshScript(commands));
  return kAgree;
}

}  // namespace

Command CompletionCommand() {
  return {.name = "completion",
          .summary = "Print a script that makes Tab complete qparity's commands",
          .parameters = {{.name = "SHELL",
                          .help = "bash or zsh",
                          .takes = Takes::kText,
                          .choices = {"bash", "zsh"},
                          .required = true}},
          .examples = {{"source <(qparity completion bash)", "In ~/.bashrc"},
                       {"source <(qparity completion zsh)", "In ~/.zshrc, after compinit"}},
          .run = PrintCompletion};
}

}  // namespace qparity::cli
