#include "server/text/jinja/evaluator.h"

#include <utility>

#include "server/text/jinja/access.h"
#include "server/text/jinja/arithmetic.h"
#include "server/text/jinja/builtins.h"
#include "server/text/jinja/comparison.h"
#include "server/text/jinja/error.h"
#include "server/text/jinja/printing.h"
#include "server/text/jinja/scope.h"

namespace loraplex::jinja {
namespace {

// How a block ended.
enum class Flow { kNormal, kBreak, kContinue };

// A macro can change a namespace, so operands are evaluated from left to right, and never as two
// arguments of one C++ call.
class Evaluator {
 public:
  Evaluator(std::span<const Variable> variables, const Limits& limits)
      : max_output_bytes_(limits.output_bytes),
        arena_(limits),
        given_(arena_, variables),
        top_(&given_) {}

  std::string Render(const Block& root) && {
    try {
      RunScope(root, top_);
    } catch (const Error& error) {
      FailAt(line_, error.message);
    }
    return std::move(output_);
  }

 private:
  Flow RunScope(const Block& block, Scope& scope) {
    for (const std::string& name : block.hidden) scope.Set(name, Undefined{name});
    return Run(block, scope);
  }

  Flow Run(const Block& block, Scope& scope) {
    const Arena::Level level(arena_);
    for (const Statement& statement : block.statements) {
      line_ = statement.line;
      if (const Flow flow = Run(statement, scope); flow != Flow::kNormal) return flow;
    }
    return Flow::kNormal;
  }

  Flow Run(const Statement& statement, Scope& scope) {
    const std::vector<Expression>& expressions = statement.expressions;
    switch (statement.kind) {
      case Statement::kPrint:
        Print(ToText(arena_, Evaluate(expressions[0], scope)).view);
        break;
      case Statement::kIf: {
        size_t i = 0;
        while (i < expressions.size() && !Evaluate(expressions[i], scope).IsTrue()) ++i;
        return Run(statement.blocks[i], scope);
      }
      case Statement::kFor:
        return RunFor(statement, scope);
      case Statement::kSet:
        Assign(statement.target, Evaluate(expressions[0], scope), scope);
        break;
      case Statement::kSetBlock: {
        Scope inner(&scope);
        const size_t start = output_.size();
        const Flow flow = RunScope(statement.blocks[0], inner);
        const Text text = TakeOutputFrom(start);
        if (flow == Flow::kNormal) Assign(statement.target, text, scope);
        return flow;
      }
      case Statement::kMacro:
        Assign(statement.target, Macro{&statement}, scope);
        break;
      case Statement::kGeneration: {
        Scope inner(&scope);
        return RunScope(statement.blocks[0], inner);
      }
      case Statement::kBreak:
        return Flow::kBreak;
      case Statement::kContinue:
        return Flow::kContinue;
    }
    return Flow::kNormal;
  }

  Flow RunFor(const Statement& statement, const Scope& scope) {
    const Target& target = statement.target;
    std::function<bool(Value&)> keep;
    if (statement.expressions.size() > 1) {
      keep = [&](Value& item) {
        // Jinja passes on the unpacked values, as a tuple.
        if (target.unpacks) item = Sequence::Of(Sequence::kTuple, Iterate(arena_, item));
        Scope inner(&scope);
        Assign(target, item, inner);
        return Evaluate(statement.expressions[1], inner).IsTrue();
      };
    }
    Loop loop(arena_, Iterate(arena_, Evaluate(statement.expressions[0], scope)), std::move(keep));
    // Jinja runs `else` unless a pass has reached the end of the body.
    bool finished_a_pass = false;
    for (Flow flow = Flow::kNormal; flow != Flow::kBreak && loop.Advance();) {
      line_ = statement.line;
      Scope inner(&scope, &loop);
      Assign(target, loop.item(), inner);
      flow = RunScope(statement.blocks[0], inner);
      finished_a_pass = finished_a_pass || flow == Flow::kNormal;
    }
    Scope inner(&scope);
    return finished_a_pass ? Flow::kNormal : RunScope(statement.blocks[1], inner);
  }

  void Assign(const Target& target, const Value& value, Scope& scope) {
    if (!target.attribute.empty()) {
      const Value object = scope.Get(target.names[0]);
      if (!object.Is<Namespace>()) FailOn("setting an attribute", object);
      return SetKey(arena_, *object.If<Namespace>()->attributes, Text{target.attribute}, value);
    }
    if (!target.unpacks) return scope.Set(target.names[0], value);
    const std::span<const Value> items = Iterate(arena_, value);
    if (items.size() != target.names.size()) {
      Fail("cannot unpack ", items.size(), " values into ", target.names.size());
    }
    for (size_t i = 0; i < items.size(); ++i) scope.Set(target.names[i], items[i]);
  }

  void Print(std::string_view text) {
    arena_.Scan(text.size());
    if (std::ssize(output_) + std::ssize(text) > max_output_bytes_) {
      Fail("the output is longer than ", max_output_bytes_, " bytes");
    }
    output_ += text;
  }

  Text TakeOutputFrom(size_t start) {
    const Text text = arena_.Copy(std::string_view(output_).substr(start));
    output_.resize(start);
    return text;
  }

  Value Evaluate(const Expression& expression, const Scope& scope) {
    const Arena::Level level(arena_);
    const int outer_line = std::exchange(line_, expression.line);
    const Value value = Dispatch(expression, scope);
    line_ = outer_line;
    return value;
  }

  Value Dispatch(const Expression& expression, const Scope& scope) {
    const std::vector<Expression>& operands = expression.operands;
    const auto operand = [&](size_t i) { return Evaluate(operands[i], scope); };
    switch (expression.kind) {
      case Expression::kConstant:
        return expression.constant;
      case Expression::kString:
        return Text{expression.text};
      case Expression::kVariable:
        return scope.Get(expression.text);
      case Expression::kList:
      case Expression::kTuple: {
        std::vector<Value>& items = arena_.NewList();
        for (const Expression& item : operands) arena_.Append(items, Evaluate(item, scope));
        const bool list = expression.kind == Expression::kList;
        return Sequence::Of(list ? Sequence::kList : Sequence::kTuple, items);
      }
      case Expression::kDict: {
        Dict& dict = arena_.NewDict();
        for (size_t i = 0; i < operands.size(); i += 2) {
          const Value key = operand(i);
          SetKey(arena_, dict, key, operand(i + 1));
        }
        return static_cast<const Dict*>(&dict);
      }
      case Expression::kAttribute:
        if (IsLoopField(expression, scope)) return scope.loop()->Field(expression.text);
        return GetAttribute(arena_, operand(0), expression.text);
      case Expression::kItem: {
        const Value parts[] = {operand(0), operand(1)};
        return GetItem(arena_, parts[0], parts[1]);
      }
      case Expression::kSlice: {
        const Value parts[] = {operand(0), operand(1), operand(2), operand(3)};
        return GetSlice(arena_, parts[0], parts[1], parts[2], parts[3]);
      }
      case Expression::kCall:
      case Expression::kFilter:
      case Expression::kTest:
        return EvaluateCall(expression, scope);
      case Expression::kSign:
        return ApplySign(expression.text, operand(0));
      case Expression::kArithmetic: {
        const Value left = operand(0);
        return Calculate(arena_, expression.text, left, operand(1));
      }
      case Expression::kComparison: {
        Value left = operand(0);
        for (size_t i = 1; i < operands.size(); ++i) {
          const Value right = operand(i);
          if (!Compare(arena_, expression.names[i - 1], left, right)) return false;
          left = right;
        }
        return true;
      }
      case Expression::kNot:
        return !operand(0).IsTrue();
      case Expression::kAnd:
      case Expression::kOr: {
        const Value left = operand(0);
        return left.IsTrue() == (expression.kind == Expression::kOr) ? left : operand(1);
      }
      case Expression::kConditional:
        break;
    }
    return operand(operand(1).IsTrue() ? 0 : 2);
  }

  static bool IsLoopField(const Expression& attribute, const Scope& scope) {
    const Expression& object = attribute.operands[0];
    return scope.loop() && object.kind == Expression::kVariable && object.text == "loop";
  }

  Value EvaluateCall(const Expression& expression, const Scope& scope) {
    const Expression& first = expression.operands[0];
    std::string_view name = expression.text;
    bool method = false;
    Value subject;
    if (expression.kind == Expression::kCall && first.kind == Expression::kAttribute &&
        !IsLoopField(first, scope)) {
      name = first.text;
      subject = Evaluate(first.operands[0], scope);
      method = HasMethod(subject, name);
      if (!method) subject = GetAttribute(arena_, subject, name);
    } else {
      subject = Evaluate(first, scope);
    }

    std::vector<Value> arguments;
    for (const Expression& argument : std::span(expression.operands).subspan(1)) {
      arguments.push_back(Evaluate(argument, scope));
    }
    const size_t keywords = expression.names.size();
    Call call{arena_, name, std::span(arguments).first(arguments.size() - keywords),
              expression.names, std::span(arguments).last(keywords)};

    if (expression.kind == Expression::kFilter) return FindFilter(name)(subject, call);
    if (expression.kind == Expression::kTest) return FindTest(name)(subject, call);
    if (method) return CallMethod(subject, call);
    if (const auto* macro = subject.If<Macro>()) {
      call.name = macro->definition->target.names[0];
      return CallMacro(*macro->definition, call);
    }
    if (!subject.Is<Function>()) FailOn("a call", subject);
    call.name = subject.If<Function>()->name;
    return CallFunction(call);
  }

  Value CallMacro(const Statement& macro, const Call& call) {
    const std::vector<std::string_view> names(macro.parameters.begin(), macro.parameters.end());
    std::vector<const Value*> bound(names.size());
    call.Bind(names, 0, bound);
    Scope scope(&top_);
    for (size_t i = 0; i < names.size(); ++i) {
      scope.Set(names[i], bound[i] ? *bound[i] : Undefined{names[i]});
    }
    const size_t first_default = names.size() - macro.expressions.size();
    for (size_t i = first_default; i < names.size(); ++i) {
      if (!bound[i]) scope.Set(names[i], Evaluate(macro.expressions[i - first_default], scope));
    }
    const size_t start = output_.size();
    RunScope(macro.blocks[0], scope);
    return TakeOutputFrom(start);
  }

  int64_t max_output_bytes_;
  Arena arena_;
  Scope given_;
  Scope top_;
  // What a macro or a set block prints is at its end for a while.
  std::string output_;
  // Of what is being evaluated. An exception leaves it at the place that failed.
  int line_ = 1;
};

}  // namespace

std::string Evaluate(const Block& root, std::span<const Variable> variables, const Limits& limits) {
  return Evaluator(variables, limits).Render(root);
}

}  // namespace loraplex::jinja
