package mobilize.android.internal.calls;

import static mobilize.android.internal.calls.Cursor.require;

import java.math.BigDecimal;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Collections;
import java.util.Deque;
import java.util.HashSet;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Schemas;
import mobilize.android.internal.base.Shared;
import mobilize.android.internal.calls.Cursor.Mismatch;
import mobilize.android.internal.calls.Cursor.Raw;

/**
 * Gives a call's arguments the types that the tool's schema names. A value is converted only if nothing is lost. A
 * method's {@code schemas} are alternatives: any one may allow the value.
 */
final class ArgumentTypes {
    private static final Set<String> ALL = new HashSet<>(Schemas.TYPES);

    private final Object root;
    private final Map<Object, Set<String>> known = new IdentityHashMap<>();

    private ArgumentTypes(Object root) {
        this.root = root;
    }

    /** Throws Mismatch if a value can't have its type. */
    static Map<String, Object> typed(Map<String, Object> arguments, Object parameters) {
        return new ArgumentTypes(parameters).table(arguments, Json.listOf(parameters));
    }

    private Object value(Object value, List<Object> schemas) {
        Set<String> types = typesOfAny(schemas).isEmpty() ? ALL : typesOfAny(schemas);
        if (value instanceof Raw raw) {
            return raw.isNumber ? number(raw.text, types) : text(raw.text, true, types, schemas);
        } else if (value instanceof String text) {
            return text(text, false, types, schemas);
        } else if (value instanceof Boolean && !types.contains("boolean") && types.contains("string")) {
            return value.toString();
        }
        require(types.contains(Schemas.typeOf(value)));
        if (value instanceof List) {
            List<Map<String, Object>> nodes = nodes(schemas);
            List<Object> items = new ArrayList<>();
            Json.list(value).forEach(item -> items.add(value(item, ofItem(nodes, items.size()))));
            return items;
        }
        return value instanceof Map ? table(Json.map(value), schemas) : value;
    }

    /** Converts an object's values. Drops an optional key whose null or blank doesn't fit, as models write those. */
    private Map<String, Object> table(Map<String, Object> fields, List<Object> schemas) {
        List<Map<String, Object>> nodes = nodes(schemas);
        Map<String, Object> typed = new LinkedHashMap<>();
        fields.forEach((key, value) -> {
            try {
                typed.put(key, value(value, ofKey(nodes, key)));
            } catch (Mismatch e) {
                String text = value instanceof Raw raw ? raw.text : String.valueOf(value);
                require(Json.listOf("", "null", "none").contains(text.trim().toLowerCase(Locale.ROOT)));
                require(nodes.stream().noneMatch(node -> Json.listed(node.get("required")).contains(key)));
            }
        });
        return typed;
    }

    /** Converts a text. If a string is allowed, it stays one, unless it is unquoted and spells null or a choice. */
    private Object text(String text, boolean unquoted, Set<String> types, List<Object> schemas) {
        if (!types.contains("string")) {
            Object value = Cursor.readValue(text);
            require(!(value instanceof String));
            return value(value, schemas);
        } else if (!unquoted || types.equals(ALL)) {
            return text;
        }
        List<Object> choices = new ArrayList<>();
        nodes(schemas).forEach(node -> choices.addAll(choicesOf(node)));
        try {
            Object value = value(Cursor.readValue(text), schemas);
            boolean isNull = Json.listOf("null", "None").contains(text.trim()); // as templates print it
            boolean fits = (value == null && isNull) || choices.stream().anyMatch(each -> Json.same(each, value));
            return fits && !choices.contains(text) && !(value instanceof String) ? value : text;
        } catch (Mismatch e) {
            return text;
        }
    }

    private static Object number(String text, Set<String> types) {
        if (!text.matches("[+-]?[0-9]+") && types.contains("number") && Double.isFinite(Double.parseDouble(text))) {
            return Double.parseDouble(text);
        }
        try {
            BigDecimal exact = new BigDecimal(text);
            boolean isShort = exact.precision() - (long) exact.scale() <= Shared.MAX_CALL_DIGITS;
            if (types.contains("integer") && isShort && exact.stripTrailingZeros().scale() <= 0) {
                return Json.narrowed(exact.stripTrailingZeros().toBigInteger());
            }
        } catch (NumberFormatException e) {
            // Its exponent is beyond any use, so it can only be a string.
        }
        require(types.contains("string") && !types.equals(ALL));
        return text;
    }

    private Set<String> typesOfAny(List<Object> schemas) {
        Set<String> types = new HashSet<>();
        schemas.forEach(schema -> types.addAll(typesOf(schema)));
        return types;
    }

    /** The types that a schema allows. A type that JSON Schema doesn't have allows all. */
    private Set<String> typesOf(Object schema) {
        if (!(schema instanceof Map)) {
            return Boolean.FALSE.equals(schema) ? Collections.emptySet() : ALL;
        } else if (known.putIfAbsent(schema, ALL) != null) { // ALL is there for a schema that refers to itself.
            return known.get(schema);
        }
        Map<String, Object> node = Json.map(schema);
        Set<String> types = new HashSet<>();
        Json.listed(node.get("type")).forEach(type -> types.add(String.valueOf(type)));
        if (types.isEmpty()) {
            choicesOf(node).forEach(choice -> types.add(Schemas.typeOf(choice)));
        }
        if (types.isEmpty() || !ALL.containsAll(types)) {
            types.addAll(ALL);
            types.retainAll(ALL);
        } else if (types.contains("number")) {
            types.add("integer");
        }
        requiredOf(node).forEach(part -> types.retainAll(typesOf(part)));
        if (!alternativesOf(node).isEmpty()) {
            types.retainAll(typesOfAny(alternativesOf(node)));
        }
        if (Schemas.saysNever(node)) {
            types.clear();
        }
        if (Json.isTrue(node.get("nullable"))) {
            types.add("null");
        }
        known.put(schema, types);
        return types;
    }

    /** The schemas that a value must fit as well: those of `allOf`, and the target of `$ref`. */
    private List<Object> requiredOf(Map<String, Object> node) {
        List<Object> parts = new ArrayList<>(Json.listed(node.get("allOf")));
        parts.addAll(Json.listed(node.get("$ref") instanceof String path ? Schemas.targetOf(path, root) : null));
        return parts;
    }

    /** These schemas, and all that they refer to or are made of. */
    private List<Map<String, Object>> nodes(List<Object> schemas) {
        List<Map<String, Object>> nodes = new ArrayList<>();
        Set<Object> seen = Collections.newSetFromMap(new IdentityHashMap<>());
        Deque<List<Object>> waiting = new ArrayDeque<>(Collections.singleton(schemas));
        while (!waiting.isEmpty()) {
            for (Object schema : waiting.pop()) {
                if (schema instanceof Map && seen.add(schema)) {
                    nodes.add(Json.map(schema));
                    waiting.push(requiredOf(Json.map(schema)));
                    waiting.push(alternativesOf(Json.map(schema)));
                }
            }
        }
        return nodes;
    }

    private static List<Object> ofKey(List<Map<String, Object>> nodes, String key) {
        List<Object> schemas = new ArrayList<>();
        for (Map<String, Object> node : nodes) {
            if (Json.map(node.get("properties")).containsKey(key)) {
                schemas.add(Json.at(node, "properties", key));
            } else if (!Json.map(node.get("patternProperties")).isEmpty()) {
                schemas.addAll(Json.map(node.get("patternProperties")).values());
            } else if (node.get("additionalProperties") instanceof Map) {
                schemas.add(node.get("additionalProperties"));
            }
        }
        return schemas;
    }

    private static List<Object> ofItem(List<Map<String, Object>> nodes, int index) {
        List<Object> schemas = new ArrayList<>();
        for (Map<String, Object> node : nodes) {
            if (index < Schemas.firstItems(node).size()) {
                schemas.add(Schemas.firstItems(node).get(index));
            } else if (node.get("items") instanceof Map) {
                schemas.add(node.get("items"));
            }
        }
        return schemas;
    }

    private static List<Object> alternativesOf(Map<String, Object> node) {
        List<Object> alternatives = new ArrayList<>(Json.listed(node.get("anyOf")));
        alternatives.addAll(Json.listed(node.get("oneOf")));
        return alternatives;
    }

    private static List<Object> choicesOf(Map<String, Object> node) {
        return node.containsKey("const") ? Collections.singletonList(node.get("const")) : Json.listed(node.get("enum"));
    }
}
