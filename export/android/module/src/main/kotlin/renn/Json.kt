// Strict accessors for Android's org.json, whose own getters coerce any value to the requested type. Each of these
// throws `JSONException` on a type mismatch.

package renn

import org.json.JSONArray
import org.json.JSONException
import org.json.JSONObject
import org.json.JSONTokener

private const val END_OF_TEXT = '\u0000'

internal fun parseObject(jsonBytes: ByteArray): JSONObject {
    val tokenizer = JSONTokener(jsonBytes.decodeToString())
    val value = try {
        tokenizer.nextValue()
    } catch (error: StackOverflowError) { // the parser has no recursion limit
        throw JSONException("The JSON is nested too deeply.")
    }
    if (value !is JSONObject || tokenizer.nextClean() != END_OF_TEXT) {
        throw JSONException("The JSON is not a single object.")
    }
    return value
}

internal inline fun <reified T : Any> JSONObject.getRequired(name: String): T =
    opt(name) as? T ?: throw JSONException("$name is missing, or has the wrong type.")

/** Returns null for a field that is null or absent. */
internal inline fun <reified T : Any> JSONObject.getOptional(name: String): T? =
    if (isNull(name)) null else getRequired<T>(name)

internal inline fun <reified T : Any> JSONObject.getList(name: String): List<T> {
    val array = getRequired<JSONArray>(name)
    return List(array.length()) {
        array.opt(it) as? T ?: throw JSONException("$name contains a value of the wrong type.")
    }
}

internal fun JSONObject.getInteger(name: String): Long =
    when (val value = opt(name)) {
        is Int -> value.toLong()
        is Long -> value
        else -> throw JSONException("$name is not an integer.")
    }

/** Reads an object whose values are all objects. */
internal fun <T> JSONObject.mapObjects(transform: (JSONObject) -> T): Map<String, T> =
    keys().asSequence().associateWith { name -> transform(getRequired<JSONObject>(name)) }
